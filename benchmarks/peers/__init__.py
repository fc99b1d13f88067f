"""What the served bundle is compared with, on each platform."""
