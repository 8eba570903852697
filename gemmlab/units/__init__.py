"""Matrix units: what one block of products does to an accumulator."""
