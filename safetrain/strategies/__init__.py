"""Where a step runs: devices, precision and the exchange of gradients."""
