# The checks that need a GPU. docs/benchmarks.md describes them.
DEVICE ?= cuda
WHEELS ?= .wheels
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64
FIGURES ?= runs/gpu
MINUTES ?= 8

.PHONY: gpu gpu-wheels

gpu:
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE) --wheels '$(WHEELS)' --figures '$(FIGURES)' \
		--minutes $(MINUTES) $(ONLY)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels '$(WHEELS)' --python $(WHEELS_PYTHON) \
		--machine $(WHEELS_MACHINE)
