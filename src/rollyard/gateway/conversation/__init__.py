"""How a call follows from its attempt's earlier ones: the turns to put back, the ids to go on from, and breaks."""
