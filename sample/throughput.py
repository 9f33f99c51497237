"""The same as `diffusionlm bench`."""

import sys

from diffusionlm.cli.main import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
