"""Op checks: samples, then what is expected of each, then what a device gave against that."""
