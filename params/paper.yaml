# gemmlab report --device h100,mi300 --params params/paper.yaml
format_version: 1
layout: paper
studies: [template]
title: Splitting the sum on two GPUs
authors: []
abstract: >
  A long sum on a matrix unit gathers rounding errors. We emulate float16 products with float32
  outputs bit by bit, and compare one chain with several.
bibliography: null  # your own .bib file, from this folder

# A key of the notebook's parameters cell replaces its value there, as in:
# chains: [1, 2, 4, 8, 16]
