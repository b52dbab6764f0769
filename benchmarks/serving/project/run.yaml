name: mlp
model: {factory: mlp.py:build, args: {kind: tiny}}
data: {train: mlp.py:data}
