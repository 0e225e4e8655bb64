import os

# TRL reports every trainer that it builds. The Hub's client reads this once, on import.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
