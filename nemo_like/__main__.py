"""`python -m nemo_like`, for where the `nemo-like` script is not on the path."""

from nemo_like.cli import main

if __name__ == "__main__":
    main()
