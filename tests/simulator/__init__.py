"""What our tests add to the HNS simulator, which is `hns.testing`.

`model` sets it up and looks inside. `kernel` makes its host a Linux namespace, and `server` with
the C files offers it as real DLL exports under Wine.
"""
