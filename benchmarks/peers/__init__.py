"""The baselines that the served bundle is compared with on each platform."""
