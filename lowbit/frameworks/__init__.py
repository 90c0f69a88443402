"""Makes ops native to a framework: allocation, device checks, gradients and tracing."""
