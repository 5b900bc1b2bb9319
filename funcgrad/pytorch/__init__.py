"""PyTorch's insides: private APIs, autograd graphs, and the source line that is running."""
