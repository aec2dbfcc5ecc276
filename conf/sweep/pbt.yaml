defaults:
  - search
  - _self_

method: pbt
trials: 8             # members of the population
