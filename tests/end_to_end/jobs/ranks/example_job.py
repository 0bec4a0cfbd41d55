import runpy

from tools.processes import ROOT, let_gloo_finish_at_exit

let_gloo_finish_at_exit()
runpy.run_path(str(ROOT / "examples" / "distributed.py"), run_name="__main__")
