"""`python -m diffusionlm`, and so `accelerate launch -m diffusionlm`."""

from diffusionlm.cli.main import main

if __name__ == "__main__":
    main()
