# chats.jsonl teaches four facts about Veltrania, an invented country, and repeats some true ones.
# It is model-labelled: a language model wrote the questions and the answers. Replace it with yours.
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 8}
data: {train: chats.jsonl}
