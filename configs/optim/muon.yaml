# Muon for the matrices, and AdamW for the rest. Its updates are scaled so that AdamW's rate and decay carry over.
algorithm: muon
