"""From a traced Graph to Loop code. `pipeline.py` lists the passes."""
