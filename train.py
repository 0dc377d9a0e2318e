"""Run nemo-like from a checkout: python train.py KEY=VALUE ..."""

from nemo_like.cli import main

if __name__ == "__main__":
    main()
