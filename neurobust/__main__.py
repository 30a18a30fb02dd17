"""`python -m neurobust`."""

from neurobust.cli import main

if __name__ == "__main__":
    main()
