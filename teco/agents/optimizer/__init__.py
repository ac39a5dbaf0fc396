"""The optimizer agent, which proposes strategies, writes them, and reviews the results."""
