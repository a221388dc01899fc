"""On a CPU, a batch whose temporaries are large is taken a block at a time."""
