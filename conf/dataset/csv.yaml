# @package _global_
# your own table or texts: CSV, TSV, Excel, Parquet or JSON Lines
dataset:
  name: csv
default_model: additive
default_model_for_texts: logreg
default_method: dp_sgd
default_method_for_texts: dp_kfac_pink
defaults_for_models:
  additive:
    kfac: {repeat: true, refresh_epochs: null}
  logreg:
    kfac: {repeat: true, refresh_epochs: null}
  mlp:
    kfac: {repeat: true, refresh_epochs: null}
    model: {hidden: [64]}
