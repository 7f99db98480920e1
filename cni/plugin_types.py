"""The values of a config's `type` that mean a Windows interface plugin."""

WINDOWS_TYPES = ("win-bridge", "win-l2bridge", "win-overlay", "sdnbridge", "sdnoverlay")
