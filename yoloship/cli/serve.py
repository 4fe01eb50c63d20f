from typing import Annotated, Any

from typer import Argument, Option

from yoloship.cli import options


@options.model_options()
def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help=f"{options.MODEL_HELP} NAME=FILE names it.")
    ],
    host: Annotated[str, Option(help="Any but loopback needs a key or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(help="Clients must send this. Safer in $YOLOSHIP_API_KEY.")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone in, on any host.")] = False,
    max_queue: Annotated[int, Option(help="Unanswered requests; more get 429.")] = 256,
    max_body_mb: Annotated[float, Option(help="The largest request, in megabytes.")] = 32,
    max_megapixels: Annotated[float, Option(help="The largest image.")] = 64,
    **model_options: Any,
) -> None:
    """Serve models over HTTP: plain image posts, Triton's protocol, and a page to try them."""
    arguments = options.without(locals())
    from yoloship.serve import serve

    serve(**arguments)
