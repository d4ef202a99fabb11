"""Internal: what every service needs: settings, membership and channels."""
