"""Fine-tunes a transformers model in NVFP4 with an ordinary PyTorch loop.

python examples/finetune.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minite

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()

minite.convert(model, "nvfp4")  # the only line that differs from BF16 training

torch.manual_seed(0)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for step in range(12):
    pairs = torch.randint(10, 100, (8, 2)).tolist()
    texts = [f"{a} and {b}, swapped, are {b} and {a}." for a, b in pairs]
    tokens = tokenizer(texts, return_tensors="pt").input_ids.to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
