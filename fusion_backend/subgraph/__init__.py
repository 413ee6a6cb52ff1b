"""Subgraph backends: selectors propose groups of nodes, and the partitioner fuses them."""
