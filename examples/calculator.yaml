# GSM8K with a calculator. Run it from the repository's root: minite train examples/calculator.yaml
model: {path: Qwen/Qwen3-0.6B}
data:
  path: openai/gsm8k
  subset: main
  system_prompt: Use the calculator for arithmetic. End with the final answer in \boxed{}.
  chat_template_args: {enable_thinking: false}
reward: math
rollout:
  tools: [examples/calculator.py:calculate]
  max_turns: 8
  max_new_tokens: 1024
eval: {path: openai/gsm8k, limit: 200}
out: runs/calculator
