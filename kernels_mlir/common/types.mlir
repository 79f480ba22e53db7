!vector = tensor<?xf32>
!rows = tensor<?x?xf32>               // [tokens, features]
!heads = tensor<?x?x?xf32>            // [tokens, heads, channels]
!integers = tensor<?xi64>             // one per token
!table = tensor<?x?xi64>              // expert ids [tokens, k], or block tables [sequences, blocks]
!codes = tensor<?x?x?x16xi32>         // [experts, panels, steps, 16 outputs]
!scales = tensor<?x?x?x16xi16>        // [experts, panels, fields, 16 outputs]
!pages = tensor<?x?x?x?xi16>          // [layers, blocks, heads, the keys and values of 64 tokens]
