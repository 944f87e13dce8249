"""distilgpt2 as the decoder of an autoregressive VAE. It needs `pip install transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppl_vae as pv
from ppl_vae.models import Autoregressive

NAME = "distilbert/distilgpt2"
tokenizer, gpt = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
start = tokenizer.bos_token_id
vae = Autoregressive(gpt.config.vocab_size, 40, decoder=gpt, start=start)

texts = ["Sally talked to John.", "An autoregressive language model is a hierarchical VAE."]
sequences = tokenizer(texts)["input_ids"]
for text, tokens, elbo in zip(texts, sequences, pv.evaluate(vae, sequences).elbo, strict=True):
    ids = torch.tensor([[start, *tokens]])
    loss = gpt(ids, labels=ids).loss.item()
    print(
        f"-ELBO {-elbo / len(tokens):.5f}, and transformers' loss {loss:.5f} nats a token: {text}"
    )
    assert abs(loss + elbo / len(tokens)) < 1e-4

print(tokenizer.decode(vae.generate(1, prompt=sequences[0], top_k=40, seed=0)[0]))
