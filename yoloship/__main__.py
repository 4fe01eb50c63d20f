"""`python -m yoloship`, which is also how `torchrun -m yoloship` starts."""

from yoloship.cli.main import main

main()
