"""A drafter of your own: prompt lookup, which guesses that the text will go on as it did the last time it got here.

    python -m examples.own_drafter [MODEL]

`draft` is captured in a CUDA graph. So it works on whole tensors of fixed shapes, and never asks for a value.
"""

import argparse

import torch
import transformers

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.generation import Generator, Requests, TargetOutput

PROMPT = "Repeat this sentence three times: A tree of guesses is checked in a single pass of the model."


class PromptLookup:
    max_depth = 16
    longest_match = 4

    def draft(self, requests: Requests, budget: int) -> Tree:
        tokens, newest = requests.tokens, requests.lengths.clamp(min=0).long()[:, None]  # ended requests are negative
        places = torch.arange(tokens.shape[1], device=tokens.device)

        # For each earlier place, count how many tokens up to it equal the text's last ones.
        matching, matched = places < newest, torch.zeros_like(tokens)
        for back in range(self.longest_match):
            matching &= (places >= back) & (tokens.roll(back, 1) == tokens.gather(1, (newest - back).clamp(min=0)))
            matched += matching

        # Take the longest match, and of those the latest. Copy what followed it, going round again at the text's end.
        match = ((matched * len(places) + places) * (places < newest)).argmax(1, keepdim=True)
        nodes = torch.arange(budget + 1, device=tokens.device).expand(len(tokens), -1)
        guesses = tokens.gather(1, newest - (-nodes) % (newest - match).clamp(min=1))

        # A chain is the simplest tree: node 0 is the newest token, and each node follows the one before.
        return rkt.tree_from_parents(
            guesses, nodes - 1, sizes=min(budget, self.max_depth) + 1, max_depth=self.max_depth
        )

    def read_prompt(self, requests: Requests, start: int, output: TargetOutput) -> None:
        """The text is all that this drafter needs, so it keeps nothing of what the model made of it."""

    def learn(self, requests: Requests, tree: Tree, output: TargetOutput, accepted: Accepted) -> None:
        """Likewise."""


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate with a prompt-lookup drafter.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)

    generator = Generator(model, drafter=PromptLookup(), budget=15)
    output = generator.generate(**inputs, max_new_tokens=48)
    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(f"{generator.stats.tokens_per_step:.2f} tokens a step")


if __name__ == "__main__":
    main()
