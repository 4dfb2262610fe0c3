"""Probes of a device's runtime. They launch no kernel but where they must, so that none can be taken for an entry."""
