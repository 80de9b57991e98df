"""Entry point for `python -m tempscale_torch`, which is equivalent to `tempscale`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
