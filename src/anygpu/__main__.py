"""`python -m anygpu`."""

from anygpu.cli import main

if __name__ == "__main__":
    main()
