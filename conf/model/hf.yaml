# @package _global_
# any Hugging Face encoder of texts or images, frozen (extra: nlp or vision)
model:
  name: hf
  source: ???
  sets_size: true
trainable: head
physical_batch_size: 64
text:
  tokenizer: ${model.source}
