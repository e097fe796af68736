# The dense set-up of the TRIAGE paper (arXiv 2610.07043), with zero gap in place of a correction.
# Not run in full: the tests run one step of it on a tiny model.
#
#   torchrun --nproc-per-node 8 -m minite train examples/qwen3-4b-dapo.yaml data.path=FILE
model:
  path: Qwen/Qwen3-4B-Base
  recompute: true
data:
  path: dapo-math-17k.parquet # In verl's layout, with each problem once.
reward: math
recipe: nvfp4-fast # Before sm_89: nvfp4,kv_cache=fp8
warm_start:
  steps: 400
steps: 600
out: runs/qwen3-4b-dapo
micro_batch_tokens: 20480
rollout:
  prompts: 16
  n: 16
  max_new_tokens: 16384
optim:
  lr: 1.0e-6 # The paper's. In docs/study.md, small W4A4 models needed 2 to 3 times BF16's rate.
