model: ddp.py:build
data: {train: ddp.py:data}
hooks: [ddp.py:Noting]
training: {steps: 1}
