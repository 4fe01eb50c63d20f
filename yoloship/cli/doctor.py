from yoloship.cli import options


def command(json: options.Json = False) -> None:
    """Say what is installed, what each model would run on, and what to fix."""
    from yoloship.workflows import doctor

    options.print_report(doctor(), json)
