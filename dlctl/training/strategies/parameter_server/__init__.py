"""The parameter server: ps tasks hold the weights, and apply the gradients that workers push."""
