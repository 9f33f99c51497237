"""The same as `diffusionlm train`, as a script for `accelerate launch`."""

import sys

from diffusionlm.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
