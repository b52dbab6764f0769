# train.csv and eval.csv hold invented support tickets, each about an account, billing or delivery.
# They are model-labelled: a language model wrote the texts and the labels. Replace them with yours.
model:
  pretrained: distilbert/distilbert-base-uncased
  task: sequence-classification
data:
  train: train.csv
  eval: eval.csv
training:
  epochs: 5
