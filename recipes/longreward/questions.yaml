# @package _global_
# LongReward's SFT data from your own documents: one question and answer on each of 8k to 64k tokens.
#
# Needs data, writer.url and writer.model.
defaults: [/questions, _self_]

min_document_tokens: 8000
