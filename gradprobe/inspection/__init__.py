"""What recording and the experiments both ask about tensors, graphs and running code."""
