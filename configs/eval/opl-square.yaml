# The OPL paper's black-box attack: Square, with 5,000 queries.
robustness:
  attacks: opl-square
