"""The same as `diffusionlm sample`."""

import sys

from diffusionlm.cli.main import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
