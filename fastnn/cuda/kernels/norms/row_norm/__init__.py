"""The kernels of layer, RMS, group and instance norm."""
