from cni_agent._cli.main import main

main()
