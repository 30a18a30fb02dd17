"""The parts of AKOrN that are written for speed. They compute what `benchmarks/plain.py` does."""
