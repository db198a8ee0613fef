"""`python -m anygpu`."""

from anygpu.tools.cli import main

if __name__ == "__main__":
    main()
