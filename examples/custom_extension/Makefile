ARCH ?= compute_75

libscaled_add.so: scaled_add.cu
	nvcc -shared -Xcompiler=-fPIC -arch=$(ARCH) $< -o $@
