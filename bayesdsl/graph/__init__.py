"""Array expressions as graphs: how they are built, run and analysed. Knows no probability."""
