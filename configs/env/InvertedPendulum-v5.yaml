# @package _global_
defaults:
  - override /network: steady
  - override /hparams: steady

env:
  id: InvertedPendulum-v5
steps: 50_000
stop_at_return: 1000  # With more training after this, the return often collapses for a while.
eval:
  episodes: 20
